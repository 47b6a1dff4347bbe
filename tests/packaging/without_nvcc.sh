# Sourced once $work is set. usage: without_nvcc FOLDER_TO_PUT_FIRST_ON_THE_PATH COMMAND...
mkdir "$work/bin"
for tool in /usr/bin/*; do
  [[ $tool == */nvcc ]] || ln -s "$tool" "$work/bin/"
done
without_nvcc() {
  env -u CUDA_HOME -u CUDA_PATH -u CUDACXX -u PYTHONPATH PATH="$1:$work/bin" "${@:2}"
}
