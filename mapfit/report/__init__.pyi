from . import comparison as comparison
from . import curves as curves
from . import datatree as datatree
from . import figures as figures
from . import fit_summary as fit_summary
from . import intervals as intervals
from . import record as record
from . import sampling as sampling
