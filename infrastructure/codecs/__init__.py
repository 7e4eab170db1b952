"""The stored formats. No other code knows their bytes, and no codec does I/O."""
