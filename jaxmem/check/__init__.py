"""`python -m jaxmem.check`, which tests the three promises on the devices that are present.

`catalog` lists the checks. `runner` starts a process for each, in which `child` calls one function
of `collectives`, `attention`, `steps`, `resume` or `plans`. `table` shows their `outcome`s.
"""
