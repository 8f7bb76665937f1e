"""What a shader is told, when it is compiled and when it runs."""
