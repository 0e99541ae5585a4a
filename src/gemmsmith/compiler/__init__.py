"""The compiler: Tile IR to Machine IR, and Machine IR to CUDA. `driver.lower` lists the passes."""
