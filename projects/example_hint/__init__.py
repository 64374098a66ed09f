from projects.example_hint.colour_hint import ColourHint

__all__ = ['ColourHint']
