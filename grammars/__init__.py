"""The lark grammars of VNN-LIB."""
