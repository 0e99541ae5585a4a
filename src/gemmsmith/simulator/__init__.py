"""The GPU simulator: runs Machine IR and finds hazards. It shares no layout code with the compiler."""
