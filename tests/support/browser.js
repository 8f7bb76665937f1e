// Carries out the WebGPU calls that browser.py sends, a batch at a time. Each reply fetches the next batch.

const objects = new Map();
const FLAGS = {usage: GPUBufferUsage, visibility: GPUShaderStage};

function revived(key, value) {
  if (Object.hasOwn(FLAGS, key)) return value.split("|").reduce((flags, name) => flags | FLAGS[key][name], 0);
  if (value?.remote !== undefined) return objects.get(value.remote);
  return value?.base64 !== undefined ? Uint8Array.fromBase64(value.base64) : value;
}

async function run(line) {
  const [result, target, method, given] = JSON.parse(line, revived);
  if (method === "release") return objects.delete(target);
  return objects.set(result, await objects.get(target)[method](...given)).get(result);
}

async function serve() {
  // A device that asks for nothing gets the default limits and no optional feature.
  const adapter = await navigator.gpu.requestAdapter(), device = await adapter.requestDevice();
  device.queue.readBuffer = async (buffer, offset, size) => {
    const staging = device.createBuffer({size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST});
    const encoder = device.createCommandEncoder();
    encoder.copyBufferToBuffer(buffer, offset, staging, 0, size);
    device.queue.submit([encoder.finish()]);
    await staging.mapAsync(GPUMapMode.READ);
    const text = new Uint8Array(staging.getMappedRange()).toBase64();
    staging.destroy();
    return text;
  };
  objects.set(0, device).set(1, device.queue);

  const reply = {value: navigator.userAgent.match(/\w*Chrome\/\d+/) + " on " + adapter.info.architecture};
  for (;;) {
    const lines = (await (await post(reply)).text()).split("\n"), scopes = ["internal", "validation"];
    scopes.forEach((scope) => device.pushErrorScope(scope));
    for (const line of lines) reply.value = await run(line);
    reply.error = (await Promise.all(scopes.map(() => device.popErrorScope()))).find(Boolean)?.message;
  }
}

const post = (message) => fetch("/", {method: "POST", body: JSON.stringify(message)});
serve().catch((error) => post({error: String(error)}));
