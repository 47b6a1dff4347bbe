"""One limit for a whole process or device, and the choice of measures that meets it."""
