"""An ensemble of detectors, with test-time augmentation and a crop classifier."""
