// Runs a TFLite file with LiteRT.js, in a classic worker.

/** Decodes Base64 `chunks` of gzip data, one at a time to limit peak memory. */
function decompress(chunks) {
  const stream = new ReadableStream({
    pull(controller) {
      if (!chunks.length) return controller.close();
      const text = atob(chunks.shift());
      const bytes = new Uint8Array(text.length);
      for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
      controller.enqueue(bytes);
    },
  });
  return new Response(stream.pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
}

async function loadRuntime(files) {
  const [litert, loader, wasmBinary] = await Promise.all([
    import("@litertjs/core"),
    decompress(files.loader),
    decompress(files.wasm),
  ]);
  // LiteRT.js would wait for a WebGPU device, which the "wasm" accelerator does not use.
  delete WorkerNavigator.prototype.gpu;
  // Emscripten's loader reads its options from this global.
  self.Module = { wasmBinary, printErr: console.debug };
  const loaderUrl = URL.createObjectURL(new Blob([loader], { type: "text/javascript" }));
  // LiteRT.js treats a URL that does not end in ".js" as a directory.
  await litert.loadLiteRt(`${loaderUrl}#.js`);
  return litert;
}

/** Returns `{side, run}`, where `run(pixels)` returns the outputs by their `outputNames`. */
export async function compileModel(files, outputNames) {
  const [litert, content] = await Promise.all([loadRuntime(files), decompress(files.model)]);
  const model = await litert.loadAndCompile(new Uint8Array(content), { accelerator: "wasm" });
  const side = model.getInputDetails()[0].shape[1];

  async function run(pixels) {
    const input = new litert.Tensor(pixels, [1, side, side, 3]);
    const tensors = await model.run([input]);
    const outputs = tensors.map((tensor) => tensor.toTypedArray().slice());
    for (const tensor of [input, ...tensors]) tensor.delete();
    return Object.fromEntries(outputNames.map((name, index) => [name, outputs[index]]));
  }

  return { side, run };
}
