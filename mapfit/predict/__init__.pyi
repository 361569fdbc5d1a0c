from . import design as design
from . import fitted_curves as fitted_curves
from . import forecast as forecast
from . import glm_statistics as glm_statistics
from . import prediction as prediction
from . import predictive as predictive
from . import residuals as residuals
from . import tangent_model as tangent_model
