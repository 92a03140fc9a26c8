"""The operators of Huawei's KDNN, which has oneDNN's conventions, on any device."""

from opwire.kdnn.recurrent import *
