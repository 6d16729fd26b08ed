"""The constants of the time model. `docs/time.md` explains the model.

`benchmarks/time_model.py` fits the four records to NVIDIA's measurements on an A100, an L40S, an
H100 and a B200: github.com/ai-dynamo/aiconfigurator at 095f58a (Apache-2.0).
"""

from typing import NamedTuple


class Kernels(NamedTuple):
    """What is fitted to cuBLAS's matmuls. The first four hold for any kernel.

    Attributes:
        launch_cycles: What the smallest kernel takes.
        memory_share: Of the memory's peak bandwidth, from Hopper on.
        older_memory_share: The same before Hopper, whose cores copy their own operands.
        cached_share: A kernel that moves this share of the L2 cache's size finds half of it there.
        sum_cycles: Times the root of a matmul's depth, the wait for a sum that cores share.
        tile_depth: Times the root of a core's FLOPs in a cycle, what it takes to start and to
            store a tile, as extra depth.
        older_idling: Before Hopper, how much longer the cores take if they have few tiles.
        flops_per_byte: The most that a card sustains for each byte of its bandwidth.
        overlap: How well arithmetic and traffic hide each other. At 1 they would add up.
    """

    launch_cycles: float = 4340
    memory_share: float = 0.943
    older_memory_share: float = 0.777
    cached_share: float = 0.221
    sum_cycles: float = 93.9
    tile_depth: float = 3.48
    older_idling: float = 0.509
    flops_per_byte: float = 416
    overlap: float = 3.26


class Attention(NamedTuple):
    """What is fitted to the forward pass of FlashAttention 2, 3 and 4.

    Attributes:
        start_cycles: What the kernel takes besides a launch and its blocks.
        block_cycles: For a core to start and to store a block of queries.
        score_cycles: For a core's softmax, for each score.
        matmul_share: Of the rate that the card sustains in large matmuls.
    """

    start_cycles: float = 5160
    block_cycles: float = 6770
    score_cycles: float = 0.0447
    matmul_share: float = 1.08


class NvLink(NamedTuple):
    """What is fitted to NCCL's collectives within a host that has NVLink.

    Attributes:
        start_cycles: What the smallest collective takes besides its hops.
        hop_cycles: For each hop that must wait for the one before.
        fill_cycles: Times the root of the MiB sent, what it takes to fill the pipeline.
        share: Of the links' bandwidth, among many devices.
        few_devices: Divided by the number of devices, how much of that share is lost.
    """

    start_cycles: float = 12700
    hop_cycles: float = 839
    fill_cycles: float = 15000
    share: float = 0.9
    few_devices: float = 0.494


class Pcie(NamedTuple):
    """What is fitted to NCCL's collectives on the one measured host without NVLink, of 8 L40S.

    Attributes:
        share: Of PCIe's bandwidth, between two devices.
        crowding: The bandwidth falls with this power of the number of devices.
    """

    share: float = 0.602
    crowding: float = 1.9


class Fitted(NamedTuple):
    """All that is fitted."""

    kernels: Kernels = Kernels()
    attention: Attention = Attention()
    nvlink: NvLink = NvLink()
    pcie: Pcie = Pcie()


FITTED = Fitted()

# From XLA's table of permutes on 8 H100 and on 8 B200 (`default_collective_perf_table`). NCCL uses
# few channels between two devices, until the array is large.
PERMUTE_BYTES_A_SECOND = 80e9
PERMUTE_SLOW_BYTES = 64 * 2**20

# From XLA's table of matmuls on an H100 (`default_matmul_perf_table`): how much longer a large one
# takes in TensorFloat-32 than its peak and its bytes explain.
FLOAT32_SLOWDOWN = 1.2

# These are assumed.
COLLECTIVE_CORES = 24  # What NCCL takes from the kernels that run beside it, over NVLink.
L2_BYTES_A_CYCLE = 40  # For each core.
HOST_SHARE = 0.75  # Of the link to the host's memory.
NETWORK_SHARE = 0.75
NETWORK_HOP_SECONDS = 5e-6

# These are assumed for a device of which only two timed rates are known, such as a CPU.
PLAIN_LAUNCH_SECONDS = 4e-6
PLAIN_HOP_SECONDS = 1e-6
PLAIN_MEMORY_SHARE = 0.71
