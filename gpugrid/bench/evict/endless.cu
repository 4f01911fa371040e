// Never returns: nobody sets the flag.
extern "C" __global__ void endless(volatile int* stop) {
    while (!*stop) {
    }
}
