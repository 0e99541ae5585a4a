"""Tapes whose arrays hold their own gradients: `gs.Tape`, and Warp's."""
