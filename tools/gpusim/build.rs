fn main() {
    // The companion libraries find this one by its soname, so a process holds a single copy of it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1");
    // Like a GPU, the state outlives `dlclose`; so does the thread that writes the report.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
