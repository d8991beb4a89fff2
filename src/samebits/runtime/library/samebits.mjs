// samebits.h for JavaScript, in a browser or in Node. The WebAssembly module imports nothing.

// By samebits_type. A bool is a byte, and a float16 or bfloat16 is given as its bits.
const ARRAY_TYPES = {
  1: Float32Array, 2: Int32Array, 3: Uint8Array, 4: BigInt64Array, 6: Uint8Array, 7: Int16Array,
  9: Int8Array, 10: Uint16Array, 11: Float64Array, 13: BigUint64Array, 16: Uint32Array,
  17: Uint16Array, 19: Uint16Array,
};
const PAGE = 65536;
const INVALID_INPUT = 14, BAD_SHAPE = 16; // of samebits_status

/** The models in the bytes of a .wasm file, each {name, inputs, outputs, create()}. */
export async function load(bytes) {
  const api = (await WebAssembly.instantiate(bytes)).instance.exports;
  const view = (Type, address, length) => new Type(api.memory.buffer, address >>> 0, length);
  const times = (count, make) => Array.from({ length: count }, (_, at) => make(at));

  function text(address) {
    const rest = view(Uint8Array, address);
    return new TextDecoder().decode(rest.subarray(0, rest.indexOf(0)));
  }

  function check(status) {
    if (status) throw new Error(text(api.samebits_status_text(status)));
  }

  function describe(tensor) {
    const [name, type, rank, shape, elementSize, byteSize, scaleCount, scaleAxis, scales, zeroPoints] =
      view(Uint32Array, tensor, 10);
    return {
      name: text(name),
      ArrayType: ARRAY_TYPES[type],
      shape: [...view(Int32Array, shape, rank)],
      length: byteSize / elementSize,
      scales: [...view(Float32Array, scales, scaleCount)],
      zeroPoints: [...view(Int32Array, zeroPoints, scaleCount)],
      scaleAxis,
    };
  }

  // An instance keeps its memory for as long as the module lives, so create few and reuse them.
  function create(model, inputs, outputs) {
    const size = api.samebits_arena_size(model) >>> 0, OPTIONS = 20, SHAPES = OPTIONS + 4;
    const HEADER = inputs.reduce((end, { shape }) => end + 8 + 4 * shape.length, SHAPES);
    const start = api.memory.grow(Math.ceil((HEADER + size) / PAGE)) * PAGE;
    view(Uint32Array, start, 2).set([start + HEADER, size]);
    check(api.samebits_create(model, start, start + OPTIONS));
    const [net] = view(Uint32Array, start + OPTIONS, 1);

    // The options are no longer needed, so a samebits_failure takes their place.
    function failure(subject) {
      const [node, rule] = [...view(Uint32Array, start, 2)].map(text);
      const [value] = view(BigInt64Array, start + 8, 1);
      const error = new RangeError(`${subject} ${JSON.stringify(node)} got ${value}, but ${rule}`);
      return Object.assign(error, { node, value });
    }

    const current = (tensors, get) => tensors.map((_, at) => describe(get(net, at)));
    const instance = {
      /** Like the model's, with the shapes that they have now. */
      inputs: current(inputs, api.samebits_current_input),
      outputs: current(outputs, api.samebits_current_output),

      /** Gives inputs new shapes, by name. Sizes that the model does not take are a RangeError. */
      resize(shapes) {
        const unknown = Object.keys(shapes).find((key) => !inputs.some(({ name }) => name === key));
        if (unknown !== undefined) throw new TypeError(`there is no input ${JSON.stringify(unknown)}`);
        let sizes = start + SHAPES + 8 * inputs.length;
        instance.inputs.forEach(({ name, shape }, at) => {
          const wanted = Object.hasOwn(shapes, name) ? shapes[name] : shape;
          if (wanted?.length !== shape.length || !wanted.every((n) => n === (n | 0))) {
            throw new TypeError(`the shape of ${JSON.stringify(name)} must be ${shape.length} integers`);
          }
          view(Uint32Array, start + SHAPES + 8 * at, 2).set([shape.length, sizes]);
          view(Int32Array, sizes, shape.length).set(wanted);
          sizes += 4 * shape.length;
        });
        const status = api.samebits_resize(net, start + SHAPES, inputs.length, start);
        if (status === BAD_SHAPE) throw failure("input");
        check(status);
        instance.inputs = current(inputs, api.samebits_current_input);
        instance.outputs = current(outputs, api.samebits_current_output);
      },

      /** From typed arrays by name, to new ones. A value that a node rejects is a RangeError. */
      run(arrays) {
        instance.inputs.forEach(({ name, ArrayType, length }, at) => {
          const given = arrays[name];
          if (!(given instanceof ArrayType) || given.length !== length) {
            throw new TypeError(`input ${JSON.stringify(name)} must be a ${ArrayType.name}(${length})`);
          }
          view(ArrayType, api.samebits_input_data(net, at), length).set(given);
        });
        const status = api.samebits_run(net);
        if (status === INVALID_INPUT || status === BAD_SHAPE) {
          check(api.samebits_last_failure(net, start));
          throw failure(status === BAD_SHAPE ? "input" : "node");
        }
        check(status);
        instance.outputs = current(outputs, api.samebits_current_output); // the data may decide a size
        return Object.fromEntries(instance.outputs.map(({ name, ArrayType, length }, at) => (
          [name, view(ArrayType, api.samebits_output_data(net, at), length).slice()]
        )));
      },
      reset: () => check(api.samebits_reset(net)),
      selfTest: () => check(api.samebits_self_test(net)),
    };
    return instance;
  }

  return times(api.samebits_model_count(), (index) => {
    const model = api.samebits_model_at(index);
    const inputs = times(api.samebits_input_count(model), (at) => describe(api.samebits_input(model, at)));
    const outputs = times(api.samebits_output_count(model), (at) => describe(api.samebits_output(model, at)));
    inputs.forEach((input, at) => {
      const lowest = view(Int32Array, api.samebits_smallest_shape(model, at), input.shape.length);
      input.smallestShape = [...lowest];
    });
    const name = text(api.samebits_model_name(model));
    return { name, inputs, outputs, create: () => create(model, inputs, outputs) };
  });
}
