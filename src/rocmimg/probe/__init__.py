"""The part of rocmimg that runs inside images: Python 3.10+, the standard library, and nothing else from rocmimg.

It is copied there under another package name, so its imports are relative.
"""
