"""Chooses a layout. From the outside in:

planner                        a request to a Plan; `explain` adds the findings, alternatives and advice
budgets                        the margins of memory to keep, and the order in which they give way
configs, branch_and_bound      the parallel configurations, and which of them to solve
stage_partition, partition_dp  the stage boundaries of one configuration
recomputation, offloading      what to recompute and to offload, given the boundaries, by `bisection`
factor_choice, tensor_shards   how a tensor group shards the weights
space                          the traced model, with a cost model for each tensor group that is tried
"""
