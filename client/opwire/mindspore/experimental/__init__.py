"""`mindspore.experimental`."""

from opwire.mindspore.experimental import optim as optim
