"""Programs that run inside pods. They may import only the standard library and tests.rig.dialects."""
