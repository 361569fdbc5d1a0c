from . import discrete as discrete
from . import hypotheses as hypotheses
from . import profile as profile
from . import random_effects as random_effects
from . import refit as refit
from . import term_tests as term_tests
