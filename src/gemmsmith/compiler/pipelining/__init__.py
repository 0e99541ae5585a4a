"""The software-pipelining pass: the loads of a `T.Pipelined` loop run ahead of their uses, in Tile IR."""
