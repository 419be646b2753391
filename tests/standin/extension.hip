// A Python extension with a kernel, for a real hipcc.
#include <Python.h>
#include <hip/hip_runtime.h>

__global__ void count_up(float *out) { out[threadIdx.x] = threadIdx.x; }

// Returns the runtime's own name for how the launch went.
static PyObject *launch(PyObject *, PyObject *) {
    count_up<<<1, 64>>>(nullptr);
    return PyUnicode_FromString(hipGetErrorName(hipGetLastError()));
}

static PyMethodDef methods[] = {{"launch", launch, METH_NOARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_kernels() { return PyModule_Create(&definition); }
