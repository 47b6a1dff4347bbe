"""The swap engine as the rest of scrimp uses it. `scrimp.memory` has its public faces."""
