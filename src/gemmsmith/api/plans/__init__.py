"""`gs.explain`, `gs.plan` and `gs.tune`: what can be done with a product short of running it."""
