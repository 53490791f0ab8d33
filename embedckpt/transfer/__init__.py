"""The one road from a source to a target: a memory budget, a plan, and a runner."""
