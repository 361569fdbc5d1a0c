from . import concerns as concerns
from . import draws as draws
from . import nuts as nuts
