from tensorserve.kernels.contraction import einsum
from tensorserve.kernels.pooling import avg_pool3d
from tensorserve.kernels.shuffle import shuffle_dim
from tensorserve.models.waveflow import WaveFlow
from tensorserve.models.decoding import *
