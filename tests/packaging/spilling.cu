// What test_machine_code.py must refuse: narrow accesses, and an array indexed at run time.
__global__ void spilling(float* values, const int* picks) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[picks[i]] = values[i];
  values[threadIdx.x] = held[picks[threadIdx.x]];
}
