"""Plans the kernels that work along one axis: orders, searches, scans and Fourier transforms."""
