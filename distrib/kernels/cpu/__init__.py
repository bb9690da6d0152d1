"""The CPU's forms of the primitives, in numba, and what compiles and runs them."""
