// A libnccl.so.2 that can be loaded, and can only tell its version.
extern "C" {
int ncclGetVersion(int* version) { return *version = ZEROD_STUB_VERSION, 0; }
void ncclGetErrorString() {}
void ncclGetLastError() {}
void ncclGetUniqueId() {}
void ncclCommInitRankConfig() {}
void ncclCommGetAsyncError() {}
void ncclCommAbort() {}
void ncclSend() {}
void ncclRecv() {}
}
