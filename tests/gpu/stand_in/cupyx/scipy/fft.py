from simulated.functions import transform

__ua_domain__ = "numpy.scipy.fft"
__ua_function__ = transform
