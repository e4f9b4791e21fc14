"""A sample of the random programs. `python tests/random_programs.py 0 5000` runs more."""

import pytest
import random_programs


@pytest.mark.parametrize("seed", range(100))
def test_a_random_program_agrees_with_numpy(seed):
    program = random_programs.generate(seed)
    print(program)
    random_programs.check(program)
