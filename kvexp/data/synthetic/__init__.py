"""Generated tasks in the families of RULER (Hsieh et al., 2024), in wording of our own."""
