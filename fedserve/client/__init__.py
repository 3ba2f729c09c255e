"""What a site imports. It needs neither the native kernels nor torch."""
