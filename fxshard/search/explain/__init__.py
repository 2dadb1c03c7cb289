"""What a plan says besides its layout: findings, the layouts that lost, and advice when nothing fits."""
