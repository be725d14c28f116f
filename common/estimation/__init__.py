"""Information matrices, Cholesky factors, anti-windup and regression rows."""
