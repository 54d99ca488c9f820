import { send, withQuery } from "./api.js";
import { element, figure, finiteRange, heatMap } from "./dom.js";
import { NPY, readNpy } from "./npy.js";
import { Panel } from "./panel.js";

export function waveflowPanel(operation) {
  let urls = [];
  const panel = new Panel("synthesize", operation, async () => {
    const body = upload.files[0] ?? (await (await send("static/sample.wav")).blob());
    const model = `v1/models/${encodeURIComponent(voice.value || "waveflow")}`;
    const file = body.name ?? "sample.wav";
    const mel = await panel.call({ path: `${model}/mel`, body, file, type: "audio/*", accept: NPY, saveAs: "mel.npy" });
    const call = { path: withQuery(`${model}/synthesize`, panel.values()), body: mel.blob, file: "mel.npy", type: NPY, accept: "audio/wav", saveAs: "result.wav" };
    const speech = await panel.call(call);
    call.path = withQuery(`${model}/synthesize`, { ...panel.values(), seed: speech.headers.get("Tensorserve-Seed") });

    const { shape: [bands, frames], data } = await readNpy(mel.blob);
    const caption = `Mel spectrogram, ${bands} bands by ${frames} frames`;
    const picture = heatMap(caption, bands, frames, (row, frame) => data[(bands - 1 - row) * frames + frame], finiteRange(data));
    picture.className = "spectrogram";
    urls.forEach(URL.revokeObjectURL);
    urls = [body, speech.blob].map(URL.createObjectURL);
    const players = ["Original", "Result"].map((label, i) =>
      figure(label, element("audio", { controls: "", src: urls[i], "aria-label": label })),
    );
    return [figure(caption, picture), element("div", { class: "pair" }, ...players)];
  });
  const link = element("a", { href: "static/sample.wav", download: "" }, "sample.wav");
  const help = element("span", {}, "WAV, FLAC, OGG or MP3, to turn into a mel and back. Without one, ", link, ".");
  const upload = panel.addField("audio", element("input", { type: "file", accept: "audio/*" }), help);
  const voice = panel.addField("model", element("select"), "A WaveFlow model.");
  panel.addParameters({}, ["mel", "z", "stream"]);
  panel.offer = (names) => voice.replaceChildren(...names.map((name) => element("option", {}, name)));
  return panel;
}
