from rlnb.networks import call_members as run_directly

__all__ = ["run_directly"]
