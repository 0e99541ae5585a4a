"""How far a result may be from the exact one, and how far it is: `gs.error_bound` and `gs.diagnose`."""
