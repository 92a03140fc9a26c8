"""Problems drawn at random, through the PyTorch device, so that no shape has been tuned to."""
