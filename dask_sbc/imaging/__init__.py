"""Image processing on arrays: filters, resampling, registration, backgrounds and optical flow."""
