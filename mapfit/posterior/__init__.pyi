from . import concerns as concerns
from . import draws as draws
from . import evidence as evidence
from . import nuts as nuts
