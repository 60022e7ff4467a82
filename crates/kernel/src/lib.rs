//! Installs guest kernels and builds their initramfs.
