"""Measuring, on sample inputs, which nodes need fp32."""
