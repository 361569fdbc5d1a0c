from . import bootstrap as bootstrap
