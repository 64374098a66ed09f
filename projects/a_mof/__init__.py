from projects.a_mof.adapter import AMoFAdapter

__all__ = ['AMoFAdapter']
