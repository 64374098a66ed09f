from projects.qa_vit.encoder import QAViTEncoder

__all__ = ['QAViTEncoder']
