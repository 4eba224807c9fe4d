"""The two train loops: our own, which resumes, and the checkout's script."""
