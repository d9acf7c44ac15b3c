import java.io.IOException;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.hadoop.mapreduce.InputSplit;
import org.apache.hadoop.mapreduce.JobContext;
import org.apache.hadoop.tools.mapred.UniformSizeInputFormat;

/** Hadoop's local job runner gives distcp one map, whatever its -m says. */
public class SplitAsOnYarn extends UniformSizeInputFormat {
    @Override
    public List<InputSplit> getSplits(JobContext job) throws IOException, InterruptedException {
        Matcher asked = Pattern.compile(" -m (\\d+)").matcher(System.getProperty("sun.java.command"));
        job.getConfiguration().set(JobContext.NUM_MAPS, asked.find() ? asked.group(1) : "20");
        return super.getSplits(job);
    }
}
