"""Random training programs, made of what ordinary scripts do. `test_random_programs.py` runs them."""
